"""Progress bars: rewriting loops to run in chunks, and the bars that the host draws between."""
