"""The loop IR, and how its functions find their memory and report to their caller."""
