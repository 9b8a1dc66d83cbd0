"""Toponode's persistence layer: the job queue, the audit trail and their statistics.

All SQL lives in this package. Each state change commits together with its audit event.
"""
