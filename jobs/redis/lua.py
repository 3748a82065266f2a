"""The opening lines of the guards' Lua scripts."""

# `now` is in milliseconds, with a fraction. Numbers leave a script through `text` or `whole`, because Redis
# cuts fractions off a reply, and Lua's own conversion keeps too few digits for a time.
CLOCK = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
local function text(number) return string.format('%.3f', number) end
local function whole(number) return string.format('%.0f', math.ceil(number)) end
local function keep(key, millis)
  if redis.call('PTTL', key) < millis then redis.call('PEXPIRE', key, whole(millis)) end
end
"""
