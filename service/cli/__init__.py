"""The `tailrace` command and its subcommands."""
