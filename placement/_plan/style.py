"""The style sheet of a plan's HTML.

Every rule is scoped to the plan's own element, and classes are prefixed, so that neither the plan
nor a notebook round it restyles the other.
"""

_LIGHT = """color-scheme: light;
  --pl-paper: #ffffff; --pl-ink: #1b2230; --pl-faint: #535d6e; --pl-rule: #d9dee7;
  --pl-line: #7d889b; --pl-device: #1d55b8; --pl-device-lane: #eef4fe; --pl-host: #8f4a00;
  --pl-host-lane: #fdf5e9; --pl-compute-on: #0b7052; --pl-callback: #b5400f;"""

_DARK = """color-scheme: dark;
  --pl-paper: #12161d; --pl-ink: #e8ecf3; --pl-faint: #a5afc0; --pl-rule: #2e3644;
  --pl-line: #76839a; --pl-device: #86b4ff; --pl-device-lane: #172236; --pl-host: #f0bb72;
  --pl-host-lane: #272119; --pl-compute-on: #5fd3ab; --pl-callback: #ff9d70;"""

_MONOSPACE = 'ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace'

# JupyterLab and VS Code have themes of their own, which outrank the system's.
PLAN = f"""
& {{ {_LIGHT} }}
@media (prefers-color-scheme: dark) {{ & {{ {_DARK} }} }}
[data-jp-theme-light="true"] &, .vscode-light & {{ {_LIGHT} }}
[data-jp-theme-light="false"] &, .vscode-dark & {{ {_DARK} }}
& {{ box-sizing: border-box; max-width: 908px; padding: 20px 24px; border-radius: 12px;
  background: var(--pl-paper); color: var(--pl-ink); font: 14px/1.45 system-ui, sans-serif;
  overflow-wrap: anywhere; }}
& h2 {{ margin: 0; font-size: 20px; color: inherit; }}
& h3 {{ margin: 20px 0 6px; font-size: 15px; color: inherit; }}
& p {{ margin: 6px 0 0; color: var(--pl-faint); }}
& ul {{ margin: 0; padding: 8px 12px 8px 28px; border-radius: 8px;
  background: var(--pl-host-lane); }}
& .pl-scroll {{ margin-top: 16px; overflow-x: auto; }}
& .pl-device {{ color: var(--pl-device); }}
& .pl-host {{ color: var(--pl-host); }}
& .pl-compute_on {{ color: var(--pl-compute-on); }}
& .pl-callback {{ color: var(--pl-callback); }}

& svg {{ display: block; width: 100%; min-width: 640px; height: auto; }}
& text {{ font: 12px {_MONOSPACE}; fill: var(--pl-ink); }}
& .pl-name {{ font-weight: 700; }}
& .pl-note {{ fill: var(--pl-faint); }}
& .pl-title {{ fill: currentColor; font-weight: 700; letter-spacing: 2px; }}
& .pl-lane.pl-device {{ fill: var(--pl-device-lane); }}
& .pl-lane.pl-host {{ fill: var(--pl-host-lane); }}
& .pl-spine {{ fill: var(--pl-device); opacity: 0.45; }}
& .pl-box {{ fill: var(--pl-paper); stroke: currentColor; stroke-width: 1.5; }}
& .pl-memory {{ fill: none; stroke: var(--pl-host); stroke-dasharray: 2 3; }}
& .pl-arrow {{ fill: var(--pl-line); }}
& .pl-frame {{ fill: none; stroke: var(--pl-line); }}
& .pl-repeat {{ stroke-dasharray: 6 4; }}
& .pl-tag {{ fill: var(--pl-paper); stroke: var(--pl-line); }}

& table {{ width: 100%; min-width: 640px; margin: 0; border-collapse: collapse;
  table-layout: auto; font-size: 13px; color: inherit; }}
& table tr, & table tbody tr:nth-child(n) {{ background: none; }}
& table th, & table td {{ padding: 5px 8px; border: 0; border-bottom: 1px solid var(--pl-rule);
  text-align: left; vertical-align: baseline; }}
& table thead th {{ color: var(--pl-faint); font-weight: 600; white-space: nowrap; }}
& table tbody th {{ font: 700 12px {_MONOSPACE}; color: var(--pl-faint); }}
& table td:first-child {{ min-width: 18ch; font: 12px {_MONOSPACE}; }}
& table td:nth-child(2) {{ white-space: nowrap; }}
& table td:nth-child(6) {{ min-width: 13ch; }}
& table td:last-child {{ min-width: 20ch; }}
& table .pl-number {{ text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }}
""".replace("&", "div.placement-plan")

PAGE = f"""
body {{ margin: 0; {_LIGHT} background: var(--pl-paper); }}
@media (prefers-color-scheme: dark) {{ body {{ {_DARK} }} }}
div.placement-plan {{ margin: auto; }}
"""
