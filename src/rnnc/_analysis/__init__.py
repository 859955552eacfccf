"""What passes, streams and back ends ask of a graph: which positions never meet, and which axis is which."""
