"""What every layer needs: checks, the warning class, atomic writes, and maps over records of tensors."""
