"""The subcommands of `tl-trace`. Each has `configure(parser)` and `run(args) -> exit code`."""
