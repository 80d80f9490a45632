"""A simulated ds4-server: the real one's flags, log, routes and cache files, with no model behind them.

It is copied into a git repository and built there, and it is the witness that ds4ctl's parsers are tested
against. So it uses the standard library only, and nothing else from ds4ctl.

In a request with tools, a line `CALL NAME {JSON}` in the newest message gets that tool call, and `THINK N`
gets N tokens of reasoning first. It also answers the questions with which ds4ctl checks a new build.

Everything is instant, unless these variables are set:

- DS4_SIM_PREFILL_TPS, DS4_SIM_DECODE_TPS, DS4_SIM_SAVE_MIB_PER_SECOND and DS4_SIM_LOAD_SECONDS set speeds.
- DS4_SIM_NOISE is the spread of each request's speeds, such as 0.05. It is seeded with the prompt.
- DS4_SIM_AGENTS makes a limit above 1,024 tokens count as none even without tools, as a summary needs.
- DS4_SIM_KEEP_ALIVE_SECONDS is the time between keep-alives in the era `late`.
"""
