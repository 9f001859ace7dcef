"""Who works when: each protocol is a SimPy generator."""
