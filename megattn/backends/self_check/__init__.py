"""Has each kernel configuration prove itself on the user's device before it is first used.

`gate` finds the step that a call takes, and `ladder` settles that step with the other `hosts`. `outline` describes a
call and one chip's parts of it. `trial` runs a part on the inputs from `data`, and compares the results with those from
`expected`, for the queries that are `sampled`. `verdicts` remembers how that went.
"""
