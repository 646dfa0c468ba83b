"""How marks appear in a jaxpr: one equation each, which stays itself under transformations."""
