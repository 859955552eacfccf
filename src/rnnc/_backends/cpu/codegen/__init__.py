"""From the loop IR to machine code, through LLVM."""
