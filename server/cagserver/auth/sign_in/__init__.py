"""Sign-in by OpenID Connect. Imported only once `[sign_in]` is set."""
