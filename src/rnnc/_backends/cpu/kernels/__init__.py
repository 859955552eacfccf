"""The generators that turn one step into a function of the loop IR."""
