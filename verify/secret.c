#include "verify/secret.h"

#include <ctype.h>
#include <fcntl.h>
#include <openssl/core_names.h>
#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/kdf.h>
#include <openssl/params.h>
#include <string.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/io.h"
#include "support/text.h"

#define MAX_FILE_BYTES (64 * KIB)
#define MAX_INFO_BYTES 512

DEFINE_CLEANUP(EVP_KDF *, EVP_KDF_free)
DEFINE_CLEANUP(EVP_KDF_CTX *, EVP_KDF_CTX_free)

/* Blanks and line ends, byte order marks, no-break spaces, and the zero bytes of UTF-16. */
static bool is_filler(unsigned char byte)
{
	return byte == 0 || byte >= 0x80 || isspace(byte);
}

bool secret_parse(const char *text, size_t len, struct secret *secret)
{
	char digits[SECRET_DIGITS + 1] = "";
	size_t count = 0;
	bool is_secret;

	for (size_t i = 0; i < len && count <= SECRET_DIGITS; i++)
		if (!is_filler((unsigned char)text[i]))
			digits[count++] = (char)tolower(text[i]);
	is_secret = count == SECRET_DIGITS && hex_decode(secret->bytes, digits, sizeof(*secret));
	explicit_bzero(digits, sizeof(digits));
	return is_secret;
}

int secret_load(const char *path, struct secret *secret, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = NULL;
	size_t len = 0;
	int ret = read_whole_file(AT_FDCWD, path, MAX_FILE_BYTES, &text, &len);
	bool is_secret = ret == 0 && secret_parse(text, len, secret);

	if (text)
		explicit_bzero(text, len);
	if (is_secret)
		return 0;
	if (ret == -ENOENT && secret_parse(path, strlen(path), secret))
		return error_set(err, -ENOKEY, "give the secret's file, and not the secret itself");
	if (ret < 0 && ret != -EFBIG)
		return error_set(err, -ENOKEY, "%s: cannot read the secret: %s", path,
				 strerror(-ret));
	return error_set(err, -ENOKEY,
			 "%s: holds no secret, which is 64 hex digits; 'layerfs keygen' makes one",
			 path);
}

void secret_wipe(struct secret *secret)
{
	explicit_bzero(secret, sizeof(*secret));
}

bool secret_equal(const void *a, const void *b)
{
	return CRYPTO_memcmp(a, b, sizeof(struct secret)) == 0;
}

int secret_derive(const struct secret *secret, const char *purpose, const void *salt, size_t len,
		  uint8_t *out, struct layerfs_error *err)
{
	CLEANUP(EVP_KDF_freep) EVP_KDF *hkdf = EVP_KDF_fetch(NULL, "HKDF", NULL);
	CLEANUP(EVP_KDF_CTX_freep) EVP_KDF_CTX *context = EVP_KDF_CTX_new(hkdf);
	char info[MAX_INFO_BYTES];
	const int info_len = snprintf(info, sizeof(info), "layerfs 1 %s", purpose);
	const OSSL_PARAM parameters[] = {
		OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, (char *)"SHA256", 0),
		OSSL_PARAM_octet_string(OSSL_KDF_PARAM_KEY, (void *)secret, sizeof(*secret)),
		OSSL_PARAM_octet_string(OSSL_KDF_PARAM_SALT, (void *)salt, len),
		OSSL_PARAM_octet_string(OSSL_KDF_PARAM_INFO, info, (size_t)info_len),
		OSSL_PARAM_END,
	};

	if (context && info_len < MAX_INFO_BYTES &&
	    EVP_KDF_derive(context, out, sizeof(*secret), parameters) == 1)
		return 0;
	ERR_clear_error();
	return error_set(err, -ELIBACC, "OpenSSL cannot derive a key with HKDF");
}

int seal_of_id(const struct secret *secret, const struct layerfs_id *id, struct seal *seal,
	       struct layerfs_error *err)
{
	struct layerfs_id alias;

	return secret_derive(secret, "alias", id, sizeof(*id), alias.bytes, err)
		       ?: seal_of_alias(secret, &alias, seal, err);
}

int seal_of_alias(const struct secret *secret, const struct layerfs_id *alias, struct seal *seal,
		  struct layerfs_error *err)
{
	*seal = (struct seal){ true, .alias = *alias };
	return secret_derive(secret, "key", alias, sizeof(*alias), seal->key.bytes, err);
}
