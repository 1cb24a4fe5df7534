#include "layers/remote/backends/sealed_body.h"

#include <inttypes.h>
#include <sys/random.h>

#include "layers/remote/http/url.h"

#define CHUNK_BYTES sizeof(struct sealed_chunk)
#define CHUNKS_AT_ONCE ((size_t)16)
#define SALT_SUFFIX "salt"

/* Up to CHUNKS_AT_ONCE chunks, from which @len bytes are wanted. */
static int seal_some(const struct sealed_body *sealed, struct cipher *cipher, uint8_t *out,
		     size_t len, uint64_t at, struct layerfs_error *err)
{
	uint8_t plain[CHUNKS_AT_ONCE * CHUNK_DATA_BYTES];
	const uint64_t first = at / CHUNK_BYTES, start = first * CHUNK_DATA_BYTES;
	const size_t room =
		(size_t)div_round_up(at % CHUNK_BYTES + len, CHUNK_BYTES) * CHUNK_DATA_BYTES;
	const size_t filled = (size_t)MIN(room, sealed->plain.size - start);
	int ret = http_body_read(&sealed->plain, plain, filled, start, err);

	memset(plain + filled, 0, room - filled);
	for (size_t i = 0, done = 0; ret == 0 && done < len; i++) {
		const size_t skipped = (at + done) % CHUNK_BYTES;
		const size_t step = MIN(len - done, CHUNK_BYTES - skipped);
		struct sealed_chunk chunk;

		memcpy(chunk.data, plain + i * CHUNK_DATA_BYTES, CHUNK_DATA_BYTES);
		ret = chunk_seal(cipher, &chunk, first + i, sealed->plain.size, err);
		memcpy(out + done, (uint8_t *)&chunk + skipped, step);
		done += step;
	}
	return ret;
}

static int read_sealed(const void *source, void *buf, size_t len, uint64_t at,
		       struct layerfs_error *err)
{
	const struct sealed_body *sealed = source;
	CLEANUP(cipher_end) struct cipher cipher = { 0 };
	int ret = cipher_begin(&cipher, &sealed->key, err);

	for (size_t done = 0, step; ret == 0 && done < len; done += step) {
		step = MIN(len - done, CHUNKS_AT_ONCE * CHUNK_BYTES - (at + done) % CHUNK_BYTES);
		ret = seal_some(sealed, &cipher, (uint8_t *)buf + done, step, at + done, err);
	}
	return ret;
}

/* By its content, so that a record that has not changed need not be sent again. */
static int salt_of_record(const struct remote_object *stored, const struct http_body *body,
			  uint8_t *salt, struct layerfs_error *err)
{
	uint8_t hash[SHA256_DIGEST_LENGTH];

	return http_body_hash(body, EVP_sha256(), hash, err)
		       ?: secret_derive(&stored->seal.key, "salt", hash, sizeof(hash), salt, err);
}

/* Random. An upload that broke off goes on with its salt, but only from the very same file. */
static int salt_of_layer(const struct remote_object *stored, const struct upload *upload,
			 uint8_t *salt, struct sidecar_key *sidecar, struct layerfs_error *err)
{
	CLEANUP(freep) char *identity = NULL;
	CLEANUP(freep) char *saved = NULL;
	char hex[2 * SALT_BYTES + 1];
	struct stat file;

	if (fstat(upload->body.fd, &file) < 0)
		return error_errno(err, "cannot read what to send");
	identity = string_format("%s %s %" PRIu64 " %lld.%ld", stored->path,
				 upload->sidecar->encoding.text, (uint64_t)file.st_ino,
				 (long long)file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
	if (!identity)
		return error_no_memory(err);
	*sidecar = *upload->sidecar;
	sidecar->encoding = digest_of(identity, strlen(identity));
	saved = upload->force ? NULL : sidecar_read(sidecar, SALT_SUFFIX);
	if (!saved || !hex_decode(salt, saved, SALT_BYTES)) {
		if (getrandom(salt, SALT_BYTES, 0) != SALT_BYTES)
			return error_errno(err, "cannot get random bytes");
		hex_encode(hex, salt, SALT_BYTES);
		sidecar_write_private(sidecar, SALT_SUFFIX, hex);
	}
	sidecar->encoding = digest_of(salt, SALT_BYTES);
	return 0;
}

int sealed_body_init(struct sealed_body *sealed, const struct remote_object *stored,
		     const struct upload *upload, struct layerfs_error *err)
{
	uint8_t salt[sizeof(struct secret)];
	int ret;

	*sealed = (struct sealed_body){
		.body = { .fd = upload->body.fd,
			  .size = sealed_size(upload->body.size),
			  .progress = upload->body.progress,
			  .make = read_sealed,
			  .source = sealed },
		.plain = upload->body,
	};
	progress_expect(sealed->body.progress, sealed->body.size - sealed->plain.size);
	ret = upload->sidecar ? salt_of_layer(stored, upload, salt, &sealed->sidecar, err)
			      : salt_of_record(stored, &upload->body, salt, err);
	return ret < 0 ? ret
		       : file_key_derive(&stored->seal.key, stored->path, salt, &sealed->key, err);
}

void sealed_body_sent(const struct sealed_body *sealed)
{
	if (sealed->sidecar.store)
		sidecar_remove(&sealed->sidecar, SALT_SUFFIX);
}

int sealed_body_append(const struct sealed_body *sealed, byte_list *bytes,
		       struct layerfs_error *err)
{
	const size_t len = (size_t)sealed->body.size;

	if (array_reserve(bytes, len) < 0)
		return error_no_memory(err);
	bytes->count += len;
	return http_body_read(&sealed->body, bytes->items + bytes->count - len, len, 0, err);
}
