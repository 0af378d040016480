"""What a report looks like.

A view turns a record into a `document`: a list of plain blocks, such as tables and listings, with no markup in them.
`html` and `text` render a document, so every output exists in both forms.

The views are `kernels`, `schedule`, `timings`, `rewrites`, `tuning`, `comparison` and `devices`. Their shared parts
come from `listings`, `figures`, `charts`, `graphs` (by way of `drawing`), `phases`, `sharding` and `threads`. `pages`
puts views together for a `Report`'s own methods, and `widgets` holds the interactive controls.
"""
