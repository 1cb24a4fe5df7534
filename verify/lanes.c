#include "verify/lanes.h"

#ifdef HAVE_IPSEC_MB

#define NO_COMPAT_IMB_API_053 /* its old names collide with OpenSSL's */

#include <intel-ipsec-mb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "support/macros.h"

/* The longest message that the library's checked entry accepts. */
#define CHECKED_BYTES ((size_t)UINT16_MAX - 1)
/* Making a manager takes a millisecond or more, so threads share the ones that there are. */
#define MAX_IDLE_MANAGERS 256

static const struct engine {
	struct lanes lanes;
	uint64_t features;
	void (*init)(IMB_MGR *manager);
} engines[] = {
	/* A pass costs as much as six messages with SHA-NI, however few lanes are filled. */
	{ { "ipsec-mb-avx512", 16, 7 }, IMB_CPUFLAGS_AVX512, init_mb_mgr_avx512 },
	/* One message leaves the SHA unit idle for half of the time. */
	{ { "ipsec-mb-sha-ni", 2, 2 }, IMB_CPUFLAGS_SSE_T2, init_mb_mgr_sse },
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static const struct engine *chosen;
static IMB_MGR *_Atomic idle_managers[MAX_IDLE_MANAGERS];

/* NULL if the CPU lacks @engine. */
static IMB_MGR *manager_new(const struct engine *engine)
{
	IMB_MGR *manager = alloc_mb_mgr(0);

	if (manager && (manager->features & engine->features) == engine->features) {
		engine->init(manager);
		if (manager->imb_errno == 0)
			return manager;
	}
	if (manager)
		free_mb_mgr(manager);
	return NULL;
}

static IMB_MGR *manager_take(void)
{
	IMB_MGR *manager = NULL;

	for (size_t i = 0; !manager && i < MAX_IDLE_MANAGERS; i++)
		if (idle_managers[i])
			manager = atomic_exchange(&idle_managers[i], NULL);
	return manager ?: manager_new(chosen);
}

static void manager_put(IMB_MGR *manager)
{
	for (size_t i = 0; manager && i < MAX_IDLE_MANAGERS; i++)
		if (!idle_managers[i])
			manager = atomic_exchange(&idle_managers[i], manager);
	if (manager)
		free_mb_mgr(manager);
}

static void choose_engine(void)
{
	if (strcmp(getenv("LAYERFS_HASHER") ?: "", "openssl") == 0)
		return;
	/* Unlike the library's own test, this one also asks whether the kernel enabled AVX-512. */
	for (size_t i = !__builtin_cpu_supports("avx512bw"); !chosen && i < ARRAY_SIZE(engines);
	     i++) {
		IMB_MGR *manager = manager_new(&engines[i]);

		chosen = manager ? &engines[i] : NULL;
		manager_put(manager);
	}
}

const struct lanes *lanes_find(void)
{
	pthread_once(&once, choose_engine);
	return chosen ? &chosen->lanes : NULL;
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
	IMB_MGR *manager = lanes_find() ? manager_take() : NULL;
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
	manager_put(manager);
	return completed == count;
}

#else

const struct lanes *lanes_find(void)
{
	return NULL;
}

bool lanes_hash(const uint8_t *const *messages, size_t count, size_t len,
		uint8_t (*digests)[SHA256_DIGEST_LENGTH])
{
	(void)messages, (void)count, (void)len, (void)digests;
	return false;
}

#endif
