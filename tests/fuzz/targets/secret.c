/* Any bytes as a secret's file. What is taken has the secret's digits, in their order. */
#include <ctype.h>

#include "support/text.h"
#include "tests/fuzz/fuzz.h"
#include "verify/secret.h"

#define DIGITS "0123456789abcdef0123456789ABCDEF0123456789abcdef0123456789abcdef"

static void make_seeds(void)
{
	fuzz_seed_text(DIGITS "\n");
	fuzz_seed_text("\xef\xbb\xbf\r\n" DIGITS "\r\n");
}

static bool run(const uint8_t *data, size_t len)
{
	char digits[SECRET_DIGITS + 1];
	struct secret secret;
	size_t count = 0;

	if (!secret_parse((const char *)data, len, &secret))
		return false;
	hex_encode(digits, secret.bytes, sizeof(secret));
	for (size_t i = 0; i < len; i++)
		if (isgraph(data[i]))
			require(count < SECRET_DIGITS && tolower(data[i]) == digits[count++]);
	require(count == SECRET_DIGITS);
	return true;
}

FUZZ_TARGET(secret)
