"""Questions asked of a trace: tables in, plain data out."""
