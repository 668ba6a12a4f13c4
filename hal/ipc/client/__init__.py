"""The calling side.

An `endpoint` is the public object, and has a `team`. That has a `dispatcher`, which makes calls and
gives each to a `driver`, one for each serving process. `state` says what may happen to a call, and
the driver makes it happen over a link. Each driver has a `supervisor`, which sees to what no caller
does. Its kinds, `parent`, `replica` and `visitor`, decide what a timeout or a death means.
"""
