"""The mounted dialects. A request belongs to the first that recognizes it."""

from ropeway.server.llm.anthropic.routes import ANTHROPIC
from ropeway.server.llm.ollama.routes import OLLAMA
from ropeway.server.llm.openai.routes import OPENAI

DIALECTS = (OLLAMA, ANTHROPIC, OPENAI)
