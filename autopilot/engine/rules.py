"""The revision number of the rules by which the engine decides.

Each `start` record and each stored state carries it. Raise it whenever the same observations could
lead to other decisions, or an attribute of a built-in detector is added, removed or renamed. Older
journals are then not derived again, and older states lose only their cache.
"""

RULES_REVISION = 3
