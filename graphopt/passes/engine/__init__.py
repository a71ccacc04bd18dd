"""What runs rules and passes: the builder, the driver and the trace."""
