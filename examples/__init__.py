"""Each example is one command: `./dev example NAME`."""
