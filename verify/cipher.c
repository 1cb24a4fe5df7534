#include "verify/cipher.h"

#include <openssl/err.h>

#include "support/bytes.h"
#include "support/cleanup.h"
#include "support/error.h"
#include "support/text.h"

#define NONCE_BYTES 12
#define ENCRYPTED_BYTES (CHUNK_LENGTH_BYTES + CHUNK_DATA_BYTES)

_Static_assert(sizeof(struct sealed_chunk) == SALT_BYTES + ENCRYPTED_BYTES + CHUNK_TAG_BYTES,
	       "it has no padding");

static int cipher_failure(struct layerfs_error *err)
{
	ERR_clear_error();
	return error_set(err, -ELIBACC, "OpenSSL cannot use AES-256-GCM");
}

int file_key_derive(const struct secret *owner_key, const char *path, const uint8_t *salt,
		    struct file_key *key, struct layerfs_error *err)
{
	CLEANUP(freep) char *purpose = string_format("file %s", path);

	if (!purpose)
		return error_no_memory(err);
	memcpy(key->salt, salt, SALT_BYTES);
	return secret_derive(owner_key, purpose, salt, SALT_BYTES, key->key.bytes, err);
}

int cipher_begin(struct cipher *cipher, const struct file_key *key, struct layerfs_error *err)
{
	cipher->context = cipher->context ?: EVP_CIPHER_CTX_new();
	memcpy(cipher->salt, key->salt, SALT_BYTES);
	if (cipher->context &&
	    EVP_CipherInit_ex(cipher->context, EVP_aes_256_gcm(), NULL, key->key.bytes, NULL, 1))
		return 0;
	return cipher_failure(err);
}

void cipher_end(struct cipher *cipher)
{
	EVP_CIPHER_CTX_free(TAKE_PTR(cipher->context));
}

/* All but the tag. */
static bool run(struct cipher *cipher, struct sealed_chunk *chunk, uint64_t number, bool seals)
{
	uint8_t nonce[NONCE_BYTES] = { 0 }, *bytes = (uint8_t *)chunk + SALT_BYTES;
	int len;

	store_le(nonce, sizeof(number), number);
	return EVP_CipherInit_ex(cipher->context, NULL, NULL, NULL, nonce, seals) &&
	       EVP_CipherUpdate(cipher->context, bytes, &len, bytes, ENCRYPTED_BYTES);
}

int chunk_seal(struct cipher *cipher, struct sealed_chunk *chunk, uint64_t number, uint64_t length,
	       struct layerfs_error *err)
{
	int len;

	memcpy(chunk->salt, cipher->salt, SALT_BYTES);
	store_le(chunk->length, CHUNK_LENGTH_BYTES, length);
	if (run(cipher, chunk, number, true) &&
	    EVP_CipherFinal_ex(cipher->context, chunk->tag, &len) &&
	    EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_AEAD_GET_TAG, CHUNK_TAG_BYTES,
				chunk->tag))
		return 0;
	return cipher_failure(err);
}

bool chunk_open(struct cipher *cipher, struct sealed_chunk *chunk, uint64_t number,
		uint64_t *length)
{
	int len;

	if (memcmp(chunk->salt, cipher->salt, SALT_BYTES) == 0 &&
	    run(cipher, chunk, number, false) &&
	    EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_AEAD_SET_TAG, CHUNK_TAG_BYTES,
				chunk->tag) &&
	    EVP_CipherFinal_ex(cipher->context, chunk->tag, &len)) {
		*length = load_le(chunk->length, CHUNK_LENGTH_BYTES);
		return true;
	}
	ERR_clear_error();
	memset(chunk->data, 0, CHUNK_DATA_BYTES);
	return false;
}

int sealed_file_open(const struct secret *owner_key, const char *path, void *bytes, size_t *len,
		     struct layerfs_error *err)
{
	CLEANUP(cipher_end) struct cipher cipher = { 0 };
	struct sealed_chunk chunk;
	struct file_key key;
	uint64_t length = 0;
	int ret;

	if (*len == 0 || *len % sizeof(chunk) != 0)
		return error_set(err, -EBADMSG, "it is cut short, or is not encrypted");
	ret = file_key_derive(owner_key, path, bytes, &key, err)
		      ?: cipher_begin(&cipher, &key, err);
	if (ret < 0)
		return ret;
	for (size_t i = 0; i < *len / sizeof(chunk); i++) {
		memcpy(&chunk, (uint8_t *)bytes + i * sizeof(chunk), sizeof(chunk));
		if (!chunk_open(&cipher, &chunk, i, &length))
			return error_set(err, -EBADMSG, "its ciphertext is damaged");
		memcpy((uint8_t *)bytes + i * CHUNK_DATA_BYTES, chunk.data, CHUNK_DATA_BYTES);
	}
	if (length > *len || sealed_size(length) != *len)
		return error_set(err, -EBADMSG, "its ciphertext is cut short");
	*len = (size_t)length;
	return 0;
}
