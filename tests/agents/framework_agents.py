"""An agent with one tool in each framework, for `real_clients`. It needs only the frameworks."""

import subprocess
import sys

# An ordinary length for instructions. The cache keeps whole pages of 16 tokens, so a conversation
# of under 320 could not be sure of 95%.
INSTRUCTIONS = " ".join(f"Rule {n}: check step {n} before you go on." for n in range(1, 31))


def shell(command: str) -> str:
    """Run a command in the project's folder."""
    return subprocess.check_output(command.split(), text=True)


def openai_agents(api, url, model, key, task):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key=key)
    served = agents.OpenAIResponsesModel(model, client)
    if api == "chat":
        served = agents.OpenAIChatCompletionsModel(
            model, client, should_replay_reasoning_content=lambda _: True
        )
    tools = [agents.function_tool(shell)]
    agent = agents.Agent(name="copier", instructions=INSTRUCTIONS, model=served, tools=tools)
    return agents.Runner.run_sync(agent, task).final_output


def pydantic_ai(api, url, model, key, task):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        provider = AnthropicProvider(base_url=url, api_key=key)
        settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 1024}}
        served = AnthropicModel(model, provider=provider, settings=settings)
    else:
        kind = {"responses": OpenAIResponsesModel, "chat": OpenAIChatModel}[api]
        served = kind(model, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=key))
    return Agent(served, instructions=INSTRUCTIONS, tools=[shell]).run_sync(task).output


if __name__ == "__main__":
    name, api = sys.argv[1].split("/")
    print({"openai-agents": openai_agents, "pydantic-ai": pydantic_ai}[name](api, *sys.argv[2:]))
