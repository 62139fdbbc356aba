"""The TIR passes that turn markers into recording code, and their hook into TileLang."""
