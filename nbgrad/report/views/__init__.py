"""What a report looks like.

Each view (`kernels`, `schedule`, `timings`, `rewrites`, `comparison`, `devices`) turns a report into a `document`:
plain blocks that know nothing of markup. `html` and `text` spell those, so that every output has its twin. `listings`,
`figures`, `graphs` (by way of `drawing`) and `charts` make the parts that views share, `pages` puts views together for
a `Report`'s own methods, and `widgets` holds the controls.
"""
