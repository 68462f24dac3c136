"""The rows of the conformance suite, and how they are recorded."""
