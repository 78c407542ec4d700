"""Tool calls, as models write them in their output text.

`formats` lists the families' formats. Each is a `ToolCallFormat`, which has the markup around a
call, with an `ArgumentSyntax`, which reads, writes and constrains the arguments inside it.
"""
