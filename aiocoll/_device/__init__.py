"""Operations on arrays in GPU memory."""
