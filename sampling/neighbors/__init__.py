"""Draws nodes' in-edges on the hosts that own them, and assembles the draws into blocks."""
