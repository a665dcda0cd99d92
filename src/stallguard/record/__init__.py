"""The only code that knows the formats: heartbeat, messages, journal and rank status."""
