"""The layer graph of a net, its parameters and weights, and the execution plan derived from it."""
