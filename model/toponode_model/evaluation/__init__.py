"""Evaluation of a bundle, or of another model's scores, and the model card that reports it.

The entry points are the modules `evaluate` (a bundle), `scores` (a table of scores) and `compare`
(several networks). "The paper" is the publication whose method Toponode reimplements.
"""
