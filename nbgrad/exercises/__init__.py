"""Judges a learner's work, and ends in a `verdict`.

`grading` checks a function, and `mistakes` looks for a pattern in its wrong elements. `rules` can check themselves, by
looking for `counterexamples` among `expressions` that they fire on. `editing` sets an edited kernel against the
generated one.
"""
