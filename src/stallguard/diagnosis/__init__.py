"""Pure functions from evidence to incidents: no clock, no I/O."""
