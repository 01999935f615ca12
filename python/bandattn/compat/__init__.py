"""Front ends for other libraries' conventions. They translate, and hold no attention arithmetic."""
