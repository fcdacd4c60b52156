"""The back ends. Each does all of `sample` and `verify`; `choice` picks one."""
