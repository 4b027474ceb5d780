"""From a job to passes, blocks and budgets. Nothing here touches the output."""
