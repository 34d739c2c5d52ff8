"""The solo-learn integration. Only the module `method` imports solo-learn."""
