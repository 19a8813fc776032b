"""From a row's messages to the texts that a model trains on.

`forms` brings messages to one form, `dialect` rewrites that form as one template wants it, `template` runs the
template, `turns` finds each answer and what precedes it at generation, and `losses` refuses what the text lacks.
"""
