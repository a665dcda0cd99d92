"""One thin file per framework: hooks in, phases out."""
