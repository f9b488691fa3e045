"""Records every rank's draws, releases and locks from inside SGLang's scheduler processes.
May import: only what the server has loaded anyway: the standard library and torch; and parsers.errors and packed."""
