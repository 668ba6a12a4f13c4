"""The calling side.

`state` says what may happen to a call, and `driver` makes it happen over a link. A `supervisor`
sees to what no caller does. Its two kinds, `parent` and `visitor`, decide what a timeout or a death
means for a `Worker` and for a `Connection`.
"""
