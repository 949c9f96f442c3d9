"""An estimator as a notebook shows it."""

import html
from typing import Any


def notebook_html(estimator: Any) -> str:
    text = f"{estimator!r}\n\n{estimator.summary()}" if hasattr(estimator, "model_") else repr(estimator)
    return f"<pre>{html.escape(text)}</pre>"
