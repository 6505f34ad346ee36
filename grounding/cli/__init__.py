"""The command-line interface. `main` declares the commands, and the other modules implement them."""
