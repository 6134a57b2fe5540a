"""The backbone. It knows no objective and no decoding rule."""
