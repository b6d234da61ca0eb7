"""Ranks, collectives, routes and ownership. Nothing else imports torch.distributed."""
