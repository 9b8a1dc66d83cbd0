"""The transactions on jobs, studies, reports and deliveries, from intake to retention.

The decisions that these transactions apply are pure functions in `toponode_db.rules`.
"""
