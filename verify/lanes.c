#include "verify/lanes.h"

#ifdef HAVE_IPSEC_MB

#define NO_COMPAT_IMB_API_053 /* its old names collide with OpenSSL's */

#include <intel-ipsec-mb.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* The longest message that the library's checked entry accepts. */
#define CHECKED_BYTES ((size_t)UINT16_MAX - 1)

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t manager_key;
static bool usable;

static void release_manager(void *manager)
{
	free_mb_mgr(manager);
}

/* Each thread gets its own on first use. NULL if there is none to be had. */
static IMB_MGR *thread_manager(void)
{
	IMB_MGR *manager = pthread_getspecific(manager_key);

	if (manager)
		return manager;
	manager = alloc_mb_mgr(0);
	if (!manager)
		return NULL;
	if ((manager->features & IMB_CPUFLAGS_AVX512) == IMB_CPUFLAGS_AVX512) {
		init_mb_mgr_avx512(manager);
		if (manager->imb_errno == 0 && pthread_setspecific(manager_key, manager) == 0)
			return manager;
	}
	free_mb_mgr(manager);
	return NULL;
}

static void start_lanes(void)
{
	/* Unlike the library's own test, this one also asks whether the kernel enabled AVX-512. */
	usable = strcmp(getenv("LAYERFS_HASHER") ?: "", "openssl") != 0 &&
		 __builtin_cpu_supports("avx512bw") &&
		 pthread_key_create(&manager_key, release_manager) == 0 && thread_manager();
}

bool lanes_available(void)
{
	pthread_once(&once, start_lanes);
	return usable;
}

/* Returns a job that has ended meanwhile, if any. */
static IMB_JOB *submit(IMB_MGR *manager, const uint8_t *message, size_t len, uint8_t *digest)
{
	*IMB_GET_NEXT_JOB(manager) = (IMB_JOB){
		.cipher_mode = IMB_CIPHER_NULL,
		.cipher_direction = IMB_DIR_ENCRYPT,
		.chain_order = IMB_ORDER_HASH_CIPHER,
		.hash_alg = IMB_AUTH_SHA_256,
		.src = message,
		.msg_len_to_hash_in_bytes = len,
		.auth_tag_output = digest,
		.auth_tag_output_len_in_bytes = SHA256_DIGEST_LENGTH,
	};
	/* Only `layerfs id` has longer ones. test_sha256 holds the library to them. */
	return len <= CHECKED_BYTES ? IMB_SUBMIT_JOB(manager) : IMB_SUBMIT_JOB_NOCHECK(manager);
}

bool lanes_hash(const uint8_t *const *messages, size_t count, size_t len,
		uint8_t (*digests)[SHA256_DIGEST_LENGTH])
{
	IMB_MGR *manager = lanes_available() ? thread_manager() : NULL;
	size_t completed = 0;
	IMB_JOB *job;

	if (!manager)
		return false;
	for (size_t i = 0; i < count; i++)
		for (job = submit(manager, messages[i], len, digests[i]); job;
		     job = IMB_GET_COMPLETED_JOB(manager))
			completed += job->status == IMB_STATUS_COMPLETED;
	while ((job = IMB_FLUSH_JOB(manager)))
		completed += job->status == IMB_STATUS_COMPLETED;
	return completed == count;
}

#else

bool lanes_available(void)
{
	return false;
}

bool lanes_hash(const uint8_t *const *messages, size_t count, size_t len,
		uint8_t (*digests)[SHA256_DIGEST_LENGTH])
{
	(void)messages, (void)count, (void)len, (void)digests;
	return false;
}

#endif
