"""Graph rewriting: the rule framework, the driver, the pipeline and the rules."""
