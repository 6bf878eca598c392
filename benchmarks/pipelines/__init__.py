"""Real pipelines, built with the real libraries; run as `python -m benchmarks.pipelines`."""
