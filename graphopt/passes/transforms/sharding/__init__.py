"""Splits a model's large products among several ranks.

One product of each pair is split along its depth. A rank then needs only some indices of that
product's operands, and so only some of theirs, back to the columns of the pair's first product.
`planning` follows those needs through the graph, each file in `ops` says how they pass through a
family of operators, and `rewriting` cuts the graph down to one rank's.
"""
